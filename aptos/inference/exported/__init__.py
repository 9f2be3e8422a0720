"""Models in ONNX: writing them, and predicting with them in ONNX Runtime."""
