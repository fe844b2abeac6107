"""Jinja templates and the device code they instantiate, installed as `codegen.templates`."""
