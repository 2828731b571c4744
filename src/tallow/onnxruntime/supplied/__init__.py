"""Stand-ins for the tool packages, which `tallow.standin` finds here."""
