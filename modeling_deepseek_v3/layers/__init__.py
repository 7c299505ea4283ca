"""The modules of the model. They hold weights under their checkpoint names; `ops` does the work."""
