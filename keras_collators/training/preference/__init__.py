"""Direct preference optimization through `Model.fit`."""
