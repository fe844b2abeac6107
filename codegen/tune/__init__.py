"""`codegen tune`: finds the quickest kernel for each shape of a config."""
