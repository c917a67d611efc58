CREATE TABLE people (
  name text PRIMARY KEY,
  token_hash bytea NOT NULL UNIQUE,
  created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE nodes (
  id text PRIMARY KEY,
  attributes jsonb NOT NULL DEFAULT '{}',
  code_hash bytea UNIQUE,
  code_expires_at timestamptz,
  token_hash bytea UNIQUE,
  next_token_hash bytea UNIQUE,
  rotate boolean NOT NULL DEFAULT false,
  revoked boolean NOT NULL DEFAULT false,
  state_id text,
  epoch integer NOT NULL DEFAULT 0,
  rules_revision bigint NOT NULL DEFAULT 0,
  barrier bigint NOT NULL DEFAULT 0,
  last_seen timestamptz,
  -- The last heartbeat, without its rules and backlogs.
  report jsonb,
  reported_at timestamptz
);

CREATE TABLE rule_versions (
  rule text NOT NULL,
  version integer NOT NULL,
  definition jsonb NOT NULL,
  -- The mapped columns of the shore's table, as they were when the version was stored.
  target jsonb NOT NULL,
  author text NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (rule, version)
);

CREATE TABLE published (
  rule text PRIMARY KEY,
  version integer NOT NULL,
  FOREIGN KEY (rule, version) REFERENCES rule_versions
);

CREATE TABLE publications (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  -- Each rule's version, or null for one that is retired.
  versions jsonb NOT NULL,
  approver text NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(),
  offered boolean NOT NULL DEFAULT false,
  finished boolean NOT NULL DEFAULT false
);
CREATE INDEX ON publications (id) WHERE NOT finished;

CREATE TABLE assignments (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL REFERENCES nodes,
  rule text NOT NULL,
  version integer NOT NULL,
  bindings jsonb NOT NULL,
  wanted boolean NOT NULL DEFAULT true,
  state text NOT NULL DEFAULT 'waiting' CHECK (state IN ('waiting', 'active', 'refused', 'ended')),
  problems jsonb NOT NULL DEFAULT '[]',
  blocked text,
  start_position text,
  FOREIGN KEY (rule, version) REFERENCES rule_versions
);
CREATE UNIQUE INDEX ON assignments (node, rule) WHERE wanted;
CREATE INDEX ON assignments (node, state);
CREATE INDEX ON assignments (rule);

-- Starts and signals for Temporal, written with the fact that causes them.
CREATE TABLE workflow_outbox (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  publication bigint NOT NULL REFERENCES publications
);

CREATE TABLE streams (
  node text NOT NULL REFERENCES nodes,
  epoch integer NOT NULL,
  name text NOT NULL,
  -- Stored without a gap up to `received`, in whole transactions up to `ready`, with results up to `settled`.
  received bigint NOT NULL DEFAULT 0,
  ready bigint NOT NULL DEFAULT 0,
  settled bigint NOT NULL DEFAULT 0,
  failures integer NOT NULL DEFAULT 0,
  retries bigint NOT NULL DEFAULT 0,
  last_error text,
  retry_at timestamptz NOT NULL DEFAULT '-infinity',
  PRIMARY KEY (node, epoch, name)
);

CREATE TABLE inbox (
  node text NOT NULL,
  epoch integer NOT NULL,
  stream text NOT NULL,
  first_seq bigint NOT NULL,
  last_seq bigint NOT NULL,
  boundary bigint NOT NULL,
  size_bytes integer NOT NULL,
  assignments bigint[] NOT NULL,
  body bytea NOT NULL,
  PRIMARY KEY (node, epoch, stream, first_seq, last_seq)
);
ALTER TABLE inbox ALTER body SET STORAGE EXTERNAL;

-- One row for a run of changes of one assignment. Each is APPLIED unless it is in `rejections`.
CREATE TABLE results (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL,
  epoch integer NOT NULL,
  rule text NOT NULL,
  assignment bigint NOT NULL,
  first_seq bigint NOT NULL,
  last_seq bigint NOT NULL,
  applied integer NOT NULL,
  rejected integer NOT NULL,
  key_hashes integer[] NOT NULL,
  receipts bytea NOT NULL,
  finished_at timestamptz NOT NULL
);
CREATE INDEX ON results (node, epoch, last_seq);
CREATE INDEX ON results (rule, id);
CREATE INDEX ON results (id) WHERE rejected > 0;
CREATE INDEX ON results USING gin (key_hashes);

CREATE TABLE rejections (
  node text NOT NULL,
  epoch integer NOT NULL,
  seq bigint NOT NULL,
  rule text NOT NULL,
  reason text NOT NULL,
  PRIMARY KEY (node, epoch, seq)
);

-- Running figures of one rule on one node, in its current epoch.
CREATE TABLE flows (
  node text NOT NULL REFERENCES nodes,
  rule text NOT NULL,
  captured bigint NOT NULL DEFAULT 0,
  change_bytes double precision NOT NULL DEFAULT 0,
  applied bigint NOT NULL DEFAULT 0,
  rejected bigint NOT NULL DEFAULT 0,
  last_applied_at timestamptz,
  last_rejection text,
  latencies_ms bigint[] NOT NULL DEFAULT '{}',
  PRIMARY KEY (node, rule)
);

-- The oldest change of each rule that has stepped out of the main stream.
CREATE VIEW held AS
SELECT s.node, s.epoch, s.name, greatest(oldest.first_seq, s.settled + 1) AS seq, oldest.assignments[1] AS assignment
FROM streams s, LATERAL (
  SELECT first_seq, assignments FROM inbox i
  WHERE (i.node, i.epoch, i.stream) = (s.node, s.epoch, s.name) ORDER BY first_seq LIMIT 1
) oldest
WHERE s.name <> 'main' AND s.ready > s.settled;

CREATE VIEW checkpoints AS
SELECT s.node, s.epoch, s.received,
  least(s.settled, (SELECT min(seq) - 1 FROM held h WHERE (h.node, h.epoch) = (s.node, s.epoch))) AS checkpoint
FROM streams s WHERE s.name = 'main';
