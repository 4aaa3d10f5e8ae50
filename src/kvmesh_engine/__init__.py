"""An engine for the line protocol that streams the layers of models which do not fit."""
