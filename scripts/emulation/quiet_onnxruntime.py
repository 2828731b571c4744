"""A pytest plugin for wine 8, under which onnxruntime crashes as soon as it logs a line."""

import onnxruntime

onnxruntime.set_default_logger_severity(4)
