"""How each kind of template turns its function's result into target documents."""
