-- Copies of the control messages that the shore's appliers have written into the binlog, kept until intake has read
-- them. `turn` is the stream offset.
CREATE TABLE unread_letters (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL,
  epoch integer NOT NULL,
  stream text NOT NULL,
  turn bigint NOT NULL,
  fingerprint bytea NOT NULL,
  body bytea NOT NULL
);
CREATE INDEX ON unread_letters (node, epoch, stream, turn);
CREATE INDEX ON unread_letters (fingerprint);

-- The keys of a ship-to-shore rule whose rows the application has written on the shore. An empty key means any row.
CREATE TABLE target_edits (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  rule text NOT NULL,
  key_hash bytea NOT NULL,
  UNIQUE (rule, key_hash)
);

-- The logical clock that reveals a restore of this database. See hawser/shore/restore_recovery.py.
CREATE TABLE store_clock (
  name text PRIMARY KEY DEFAULT 'store ' || left(md5(gen_random_uuid()::text), 16),
  ticks bigint NOT NULL DEFAULT 0,
  went_back boolean NOT NULL DEFAULT false
);
INSERT INTO store_clock DEFAULT VALUES;

-- Why the conflict's last step failed, and since when its steps have been failing.
ALTER TABLE conflicts ADD failure text, ADD failing_since timestamptz;
CREATE INDEX ON conflicts (failing_since) WHERE failing_since IS NOT NULL AND closed_at IS NULL;

-- The finished snapshots that have compared all rows of their rule.
CREATE VIEW whole_comparisons AS
SELECT id, node, rule, finished_at FROM snapshots WHERE state = 'done' AND NOT coalesce((job->'only_orphans')::boolean, false)
  AND (purpose IN ('verify', 'repair', 'catch_up') OR purpose = 'load' AND (job->'new_rows')::boolean);

-- The keys that each catch-up or resend was given to repair.
CREATE VIEW given_keys AS
SELECT s.id AS snapshot, k.key_hash FROM snapshots s JOIN sought k USING (rule, source, purpose) WHERE k.node IN (s.node, '');
