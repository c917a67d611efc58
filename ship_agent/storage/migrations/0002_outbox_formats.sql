-- The format of each part of the outbox. Release 0.1.0 fills `outbox` by position, so that table cannot gain a column.
-- A part that has no row here was written by that release, in format 1.
CREATE TABLE outbox_formats (last_seq INTEGER PRIMARY KEY, format INTEGER NOT NULL);
CREATE TRIGGER drop_outbox_format AFTER DELETE ON outbox
BEGIN
  DELETE FROM outbox_formats WHERE last_seq = OLD.last_seq;
END;

-- This record lets an earlier release open the state. A recovery empties every table, and must leave it.
INSERT OR REPLACE INTO facts (name, body) VALUES ('Format', '{"version": 2, "oldest_reader": 1}');
CREATE TRIGGER keep_format BEFORE DELETE ON facts WHEN OLD.name = 'Format'
BEGIN
  SELECT RAISE(IGNORE);
END;
