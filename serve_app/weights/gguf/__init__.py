"""GGUF, the format of llama.cpp and Ollama, read as a checkpoint of transformers."""
