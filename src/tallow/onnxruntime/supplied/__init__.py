"""Stand-ins for the tool packages, which `tallow.support.onnxruntime_hook` finds here."""
