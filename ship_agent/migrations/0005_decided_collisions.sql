-- A collision that has had its verdict, and is remembered until the shore has sent the rows that it has kept back.
ALTER TABLE set_aside ADD decided INTEGER NOT NULL DEFAULT 0;
