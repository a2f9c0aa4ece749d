"""What every operation uses: array helpers, argument checks, and the machinery of a primitive.

A primitive (`primitive`) describes each call (`plans`), and `choice` finds a backend's plan for it.
"""
