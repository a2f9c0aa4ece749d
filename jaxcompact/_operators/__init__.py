"""The operator compiler, which turns a user's function into steps that any backend can run.

`reader` traces the function into a `program.Program`, or for a scan an `operator.Operator`. A
function of whole arrays gets an `outline` instead. `precision` says when wider floats are safe.
"""
