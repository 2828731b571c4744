"""Tests of the ONNX front end, and the fuzzer that attacks it."""
