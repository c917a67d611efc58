-- See unread_messages.py.
CREATE TABLE unread_letters (
  id INTEGER PRIMARY KEY, stream TEXT NOT NULL, turn INTEGER NOT NULL, fingerprint BLOB NOT NULL, body BLOB NOT NULL
);
CREATE INDEX unread_letters_by_fingerprint ON unread_letters (fingerprint);
CREATE INDEX unread_letters_by_turn ON unread_letters (stream, turn);

-- The keys of a shore-to-ship rule whose rows the application has written on board. An empty key stands for any row.
CREATE TABLE target_edits (id INTEGER PRIMARY KEY, rule TEXT NOT NULL, key BLOB NOT NULL, UNIQUE (rule, key));

-- Marks a collision that has had its verdict. It is remembered until the shore has sent the rows that it has kept back.
ALTER TABLE set_aside ADD decided INTEGER NOT NULL DEFAULT 0;

UPDATE facts SET body = json_set(body, '$.version', 4) WHERE name = 'Format';
