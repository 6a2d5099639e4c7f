"""Where examples come from: text, tables and Arrow."""
