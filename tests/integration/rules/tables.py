"""The table that the tests of publication, filters and refusals share."""

PLAIN = "CREATE TABLE x_t (id INT PRIMARY KEY, title VARCHAR(20), status VARCHAR(9))"
