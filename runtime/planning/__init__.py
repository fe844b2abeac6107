"""Everything between a call and its launches that all operations share. `dispatch` is the place to start."""
