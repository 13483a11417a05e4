"""The plugin for vLLM. `plugin.py` is its entry point, and `loader.py` lists its parts."""
