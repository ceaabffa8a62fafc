"""Values that go into and come out of a model: types, files, comparison, quantization."""
