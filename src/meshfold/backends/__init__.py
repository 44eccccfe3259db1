"""Back ends spell a Program's instructions in another language. They decide nothing."""
