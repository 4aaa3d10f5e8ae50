"""llama.cpp's slot files, formats 2 and 4: where in them each part of a sequence's state lies."""
