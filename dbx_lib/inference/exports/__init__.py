"""The forms in which a model leaves: SavedModel, Keras, MLflow, ONNX and TFLite."""
