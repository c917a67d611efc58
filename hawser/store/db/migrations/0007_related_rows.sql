-- A rule file that has been stored, and waits for one approval. See hawser/store/rules/proposals.py.
CREATE TABLE proposals (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  -- Each rule's version, or null for one to retire.
  versions jsonb NOT NULL,
  -- What the approver reads: how each rule differs from the published one, and the warnings that the author got.
  rules jsonb NOT NULL,
  warnings jsonb NOT NULL,
  author text NOT NULL,
  approver text,
  state text NOT NULL DEFAULT 'open' CHECK (state IN ('open', 'published', 'superseded')),
  created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON proposals (id) WHERE state = 'open';

-- Each ship's lasting offset for interleaved keys. The shore's is 1. See hawser/core/rows/interleaving.py.
ALTER TABLE nodes ADD key_offset integer;
UPDATE nodes SET key_offset = numbered.key_offset
FROM (SELECT id, 1 + row_number() OVER (ORDER BY retired, id) AS key_offset FROM nodes) numbered WHERE numbered.id = nodes.id;
CREATE UNIQUE INDEX ON nodes (key_offset);
-- A sequence would use up an offset each time that a node is given a new code.
CREATE FUNCTION next_key_offset() RETURNS integer VOLATILE LANGUAGE sql AS $$
  SELECT pg_advisory_xact_lock(hashtext('hawser key offsets'));
  SELECT coalesce(max(key_offset), 1) + 1 FROM nodes
$$;
ALTER TABLE nodes ALTER key_offset SET DEFAULT next_key_offset();

-- The barrier that follows the writes with which the ship has last moved a record to a new key.
ALTER TABLE nodes ADD renumbering_barrier bigint NOT NULL DEFAULT 0;

-- For each rule with interleaved keys, a value that the ships' new keys must exceed.
CREATE TABLE key_floors (rule text PRIMARY KEY, floor numeric NOT NULL, read_at timestamptz NOT NULL);

-- The last check of the shore's own keys. See hawser/site/capture/key_checks.py.
CREATE TABLE shore_keys (report jsonb NOT NULL DEFAULT '{}');
INSERT INTO shore_keys DEFAULT VALUES;
INSERT INTO turns (name) VALUES ('keys');

-- False for the versions that were stored while a sentence under `keys_kept_apart` allowed an AUTO_INCREMENT key.
ALTER TABLE rule_versions ADD checks_keys boolean NOT NULL DEFAULT false;
ALTER TABLE rule_versions ALTER checks_keys SET DEFAULT true;

-- For each table on the shore, the highest key that a verdict has given to a ship's record.
CREATE TABLE new_keys (shore_table text PRIMARY KEY, highest numeric NOT NULL);

-- The parents' keys that the shore has freed, until each ship has answered that command. See hawser/core/capture/freed_keys.py.
CREATE TABLE freed_keys (
  key bytea NOT NULL,
  seq bigint NOT NULL,
  digest bytea,
  moved boolean NOT NULL,
  statement text,
  origin text NOT NULL,
  audience bigint NOT NULL,
  -- The change that has taken the key for another record, and its origin. 0 if the same record has come back.
  reused_seq bigint,
  reused_by text,
  PRIMARY KEY (key, seq)
);
CREATE INDEX ON freed_keys (audience, seq);

-- The parent chains of a rule that follows another. See hawser/core/rules/related/chain.py.
ALTER TABLE assignments ADD parents jsonb NOT NULL DEFAULT '{}';

-- The ship's warnings about its own triggers, while it runs the assignment.
ALTER TABLE assignments ADD warnings jsonb;

-- The rows that a ship has retained outside its scope. It may have deleted them since. See hawser/core/rows/leaving.py.
CREATE TABLE retained_rows (node text NOT NULL, identity bytea NOT NULL, PRIMARY KEY (node, identity));

-- Rows outside a ship's scope whose delete would change rows of that ship. See hawser/shore/outside_parents.py.
CREATE TABLE outside_parents (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL,
  rule text NOT NULL,
  identity bytea NOT NULL,
  key bytea NOT NULL,
  UNIQUE (node, identity)
);
INSERT INTO turns (name) VALUES ('outside parents');
