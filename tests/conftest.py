import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Apart from the user's own cache, but kept between runs so that the tests compile little.
os.environ["TALLOW_CACHE_DIR"] = str(Path(__file__).parents[1] / ".cache" / "tests")
