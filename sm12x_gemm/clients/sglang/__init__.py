"""The plugin for SGLang. `plugin.py` is its entry point, and lists its parts."""
