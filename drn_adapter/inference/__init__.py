"""Running an adapted model: images of any size, video streams, batch jobs and ONNX export."""
