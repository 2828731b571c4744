"""What Optimum needs of this package to run models, for when onnxruntime is not installed."""
