"""How engines, and programs that were written for DeepGEMM, come to use this library."""
