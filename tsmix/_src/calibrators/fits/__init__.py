"""The fits, in JAX. A record in `methods/` names its own, which is loaded when it is called."""
