SELECT * EXCLUDE (cells) FROM incoming
