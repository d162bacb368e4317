"""How well models train with each option."""
