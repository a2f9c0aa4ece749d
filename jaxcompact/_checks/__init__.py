"""Argument checks that the public functions share. `name` is the public function's, for errors."""
