-- See set_aside.py. A key collides if the ship and the shore may each have inserted a record under it.
CREATE TABLE set_aside (key BLOB PRIMARY KEY, rule TEXT NOT NULL, collides INTEGER NOT NULL) WITHOUT ROWID;
CREATE INDEX set_aside_by_rule ON set_aside (collides, rule);

UPDATE facts SET body = json_set(body, '$.version', 3) WHERE name = 'Format';
