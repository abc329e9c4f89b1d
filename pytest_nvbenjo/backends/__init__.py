"""Loading, watching and replaying models. Only this package imports torch or onnxruntime."""
