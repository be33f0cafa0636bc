"""The parts of `versus_llama_cpp.py`. Each group of rows is a function from a `Setup` to its `Row`s."""
