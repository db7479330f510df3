"""The core: what a model is (`Adapter`), a batch (`Frame`), a hook (`Scope`) and a pass (`Trace`). And model files."""
