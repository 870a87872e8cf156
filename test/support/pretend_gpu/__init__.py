"""A pretended H100, on which SGLang's scheduler serves a GPU's launch. docs/platforms.md says what is real."""
