"""The sweep file: its typed form, and reading it."""
