"""Pure planning: frozen values in, frozen values out, with no GPU and no tracing."""
