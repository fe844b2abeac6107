"""Turns sources into cubins, and writes bundles. Compiling needs the packages that only `cutlass-codegen` installs."""
