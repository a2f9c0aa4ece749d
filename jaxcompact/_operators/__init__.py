"""The operator compiler, which turns a user's function into steps that any backend can run.

`reader` traces the function into a `program.Program`, or for a scan an `operator.Operator`. A
function of whole arrays gets an `outline` instead, and `unrolling` turns that into scalar steps if
the arrays are small. `precision` says how the steps may round, `wide_range` keeps products in
range, and `directions` pairs up the elements that an operator combines.
"""
