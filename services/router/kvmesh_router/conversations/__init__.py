"""Conversations whose history the server keeps."""
