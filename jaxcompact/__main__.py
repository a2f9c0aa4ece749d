"""`python -m jaxcompact` runs the self-check."""

from jaxcompact._selfcheck import main

if __name__ == "__main__":
    raise SystemExit(main())
