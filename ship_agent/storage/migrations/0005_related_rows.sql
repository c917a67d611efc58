-- The parents' keys that the ship has freed. See hawser/core/capture/freed_keys.py. `reused_seq` is that of the last
-- change that has taken the key for another record. A key is forgotten together with the ship's last write to it.
CREATE TABLE freed_keys (
  key BLOB PRIMARY KEY, rule TEXT NOT NULL, digest BLOB, moved INTEGER NOT NULL, statement TEXT,
  is_free INTEGER NOT NULL, reused_seq INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX freed_keys_by_rule ON freed_keys (rule);
CREATE TRIGGER forget_freed_key AFTER DELETE ON own_writes BEGIN DELETE FROM freed_keys WHERE key = OLD.key; END;

-- The rows that have left the ship's scope, and that it keeps for others. See hawser/site/apply/retention.py.
CREATE TABLE retained_rows (rule TEXT, key BLOB, digests BLOB NOT NULL, PRIMARY KEY (rule, key)) WITHOUT ROWID;

UPDATE facts SET body = json_set(body, '$.version', 5) WHERE name = 'Format';
