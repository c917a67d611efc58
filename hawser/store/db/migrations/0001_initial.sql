CREATE TABLE people (name text PRIMARY KEY, roles text[] NOT NULL);
CREATE UNIQUE INDEX ON people (lower(name));

CREATE TABLE tokens (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  person text NOT NULL REFERENCES people ON DELETE CASCADE,
  kind text NOT NULL CHECK (kind IN ('token', 'link', 'session')),
  -- The token that a link or a session was made with.
  root bigint REFERENCES tokens ON DELETE CASCADE,
  hash bytea NOT NULL UNIQUE,
  expires_at timestamptz NOT NULL,
  revoked boolean NOT NULL DEFAULT false
);
CREATE VIEW working_tokens AS SELECT * FROM tokens WHERE kind = 'token' AND NOT revoked AND expires_at > now();

CREATE TABLE nodes (
  id text PRIMARY KEY,
  attributes jsonb NOT NULL DEFAULT '{}',
  code_hash bytea UNIQUE,
  code_expires_at timestamptz,
  token_hash bytea UNIQUE,
  next_token_hash bytea UNIQUE,
  rotate boolean NOT NULL DEFAULT false,
  revoked boolean NOT NULL DEFAULT false,
  retired boolean NOT NULL DEFAULT false,
  state_id text,
  -- Of its last report. See hawser/core/lineage.py.
  stamp jsonb NOT NULL DEFAULT '{}',
  fault text CHECK (fault IN ('copied', 'twins', 'forgotten')),
  -- Whether it is to start a new epoch.
  recovering text CHECK (recovering IN ('yes', 'if_forgotten')),
  epoch integer NOT NULL DEFAULT 0,
  rules_revision bigint NOT NULL DEFAULT 0,
  barrier bigint NOT NULL DEFAULT 0,
  settings jsonb NOT NULL DEFAULT '{}',
  settings_version integer NOT NULL DEFAULT 0,
  paused boolean NOT NULL DEFAULT false,
  -- Counts the changes of its settings, its pause and its expiries.
  governance bigint NOT NULL DEFAULT 0,
  last_seen timestamptz,
  -- The last heartbeat, without its rules and backlogs.
  report jsonb,
  reported_at timestamptz
);

CREATE FUNCTION is_online(last_seen timestamptz, token_hash bytea, within interval) RETURNS boolean STABLE LANGUAGE sql
AS 'SELECT coalesce(last_seen > now() - within, false) AND token_hash IS NOT NULL';

-- Version 0 is the defaults.
CREATE TABLE node_settings (
  node text NOT NULL REFERENCES nodes ON DELETE CASCADE,
  version integer NOT NULL,
  settings jsonb NOT NULL,
  -- The version that a rollback goes to.
  previous integer NOT NULL,
  author text NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (node, version)
);

-- With an empty rule, all of the day's bytes.
CREATE TABLE usage (
  node text NOT NULL,
  day date NOT NULL,
  rule text NOT NULL,
  epoch integer NOT NULL,
  up bigint NOT NULL,
  down bigint NOT NULL,
  PRIMARY KEY (node, day, rule, epoch)
);
CREATE INDEX ON usage (day, node);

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

CREATE TABLE approvals (
  rule text NOT NULL,
  version integer NOT NULL,
  approver text NOT NULL,
  PRIMARY KEY (rule, version),
  FOREIGN KEY (rule, version) REFERENCES rule_versions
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

CREATE VIEW version_states AS
SELECT v.*, a.approver, p.version AS published_version, CASE
  WHEN v.version = p.version THEN 'published'
  WHEN EXISTS (SELECT FROM publications WHERE versions @> jsonb_build_object(v.rule, v.version)) THEN 'retired'
  WHEN a.approver IS NOT NULL THEN 'approved'
  ELSE 'draft'
END AS state
FROM rule_versions v LEFT JOIN approvals a USING (rule, version) LEFT JOIN published p USING (rule);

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
  kind text NOT NULL,
  subject text NOT NULL,
  not_before timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON workflow_outbox (kind, subject);

CREATE TABLE streams (
  node text NOT NULL REFERENCES nodes,
  epoch integer NOT NULL,
  name text NOT NULL,
  -- Turns: stored up to `received`, with results up to `settled`.
  received bigint NOT NULL DEFAULT 0,
  settled bigint NOT NULL DEFAULT 0,
  failures integer NOT NULL DEFAULT 0,
  retries bigint NOT NULL DEFAULT 0,
  last_error text,
  last_error_at timestamptz,
  retry_at timestamptz NOT NULL DEFAULT '-infinity',
  PRIMARY KEY (node, epoch, name)
);

CREATE TABLE inbox (
  node text NOT NULL,
  epoch integer NOT NULL,
  stream text NOT NULL,
  first_turn bigint NOT NULL,
  last_turn bigint NOT NULL,
  size_bytes integer NOT NULL,
  assignment bigint NOT NULL,
  body bytea NOT NULL,
  PRIMARY KEY (node, epoch, stream, first_turn)
);
ALTER TABLE inbox ALTER body SET STORAGE EXTERNAL;

-- Parcels from ships that lack a piece, or whose predecessor has yet to arrive.
CREATE TABLE pieces (
  node text NOT NULL,
  seq bigint NOT NULL,
  crc bigint NOT NULL,
  "offset" integer NOT NULL,
  rule text NOT NULL,
  -- For one that is whole: the seq that it needs of each rule.
  needs jsonb,
  body bytea NOT NULL,
  PRIMARY KEY (node, seq, crc, "offset")
);
ALTER TABLE pieces ALTER body SET STORAGE EXTERNAL;

-- One row for a run of changes of one rule version. Each is APPLIED, or on the shore FORWARDED, unless it is in
-- `exceptions`. Here and there, epoch 0 stands for the shore's changes.
CREATE TABLE results (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL,
  epoch integer NOT NULL,
  rule text NOT NULL,
  assignment bigint NOT NULL,
  origin text NOT NULL,
  audience bigint,
  first_seq bigint NOT NULL,
  last_seq bigint NOT NULL,
  key_hashes integer[] NOT NULL,
  receipts bytea NOT NULL,
  finished_at timestamptz NOT NULL
);
CREATE INDEX ON results (node, epoch, last_seq);
CREATE INDEX ON results (rule, id);
CREATE INDEX ON results USING gin (key_hashes);

-- A command that its ship has passed (flows.through) is COMMAND_APPLIED unless it is here.
CREATE TABLE exceptions (
  node text NOT NULL,
  epoch integer NOT NULL,
  seq bigint NOT NULL,
  rule text NOT NULL,
  -- Null while the whole row of the key `fetching` is on its way, or is kept back by a blocked source.
  result text,
  reason text,
  conflict bigint,
  fetching bytea,
  resent boolean NOT NULL DEFAULT false,
  number bigint GENERATED ALWAYS AS IDENTITY,
  PRIMARY KEY (node, epoch, seq)
);
CREATE INDEX ON exceptions (seq) WHERE epoch = 0;
CREATE INDEX ON exceptions (node, fetching) WHERE result IS NULL;
CREATE INDEX ON exceptions (number) WHERE result IN ('REJECTED', 'COMMAND_REJECTED');
CREATE INDEX ON exceptions (rule, node) WHERE result IN ('REJECTED', 'COMMAND_REJECTED');

-- These wait for their whole row, and no checkpoint passes them.
CREATE VIEW fetching AS SELECT node, epoch, seq, rule FROM exceptions WHERE result IS NULL AND reason IS NULL;

-- Changes that did not travel. Each fate is as in hawser/core/spared.py.
CREATE TABLE spared (
  node text NOT NULL,
  epoch integer NOT NULL,
  rule text NOT NULL,
  first_seq bigint NOT NULL,
  last_seq bigint NOT NULL,
  seqs bigint[] NOT NULL,
  fates bigint[] NOT NULL
);
CREATE INDEX ON spared (rule, epoch, last_seq);

CREATE TABLE expiries (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL REFERENCES nodes ON DELETE CASCADE,
  rule text NOT NULL,
  version integer NOT NULL,
  direction text NOT NULL,
  "column" text NOT NULL,
  cutoff text NOT NULL,
  keeps_deletes boolean NOT NULL,
  dry_run boolean NOT NULL,
  owner text NOT NULL,
  actor text NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(),
  -- Null until the backlog has been counted.
  through bigint,
  changes bigint,
  size_bytes bigint,
  finished boolean NOT NULL DEFAULT false
);
CREATE INDEX ON expiries (node) WHERE NOT finished;

-- The baselines of a ship's rows that have missed expired commands.
CREATE TABLE lapsed (node text, rule text, key_hash bytea, baseline bytea NOT NULL, PRIMARY KEY (node, rule, key_hash));

CREATE SEQUENCE result_revisions;

-- Running figures of one rule on one node, one way. Those of the way up are of the current epoch.
CREATE TABLE flows (
  node text NOT NULL REFERENCES nodes,
  rule text NOT NULL,
  direction text NOT NULL,
  -- As the ship last reported it.
  backlog jsonb NOT NULL DEFAULT '{}',
  -- Seqs: in the inbox, or in parcels for the ship, up to `sent`, and with results up to `through`.
  sent bigint NOT NULL DEFAULT 0,
  through bigint NOT NULL DEFAULT 0,
  revision bigint NOT NULL DEFAULT 0,
  -- See Overtaken in hawser/core/changes.py.
  overtaken_seq bigint NOT NULL DEFAULT 0,
  freeing_seq bigint NOT NULL DEFAULT 0,
  overtaken_assignment bigint,
  -- What compression left of the last large parcel for the ship.
  ratio double precision,
  merged bigint NOT NULL DEFAULT 0,
  expired bigint NOT NULL DEFAULT 0,
  applied bigint NOT NULL DEFAULT 0,
  rejected bigint NOT NULL DEFAULT 0,
  resent bigint NOT NULL DEFAULT 0,
  conflicted bigint NOT NULL DEFAULT 0,
  last_applied_at timestamptz,
  last_rejection text,
  latencies_ms bigint[] NOT NULL DEFAULT '{}',
  PRIMARY KEY (node, rule, direction)
);

-- The shore's own intake: one row.
CREATE TABLE shore (
  single boolean PRIMARY KEY DEFAULT true CHECK (single),
  -- Counts the cursor's moves, which fences a stale worker.
  moves bigint NOT NULL DEFAULT 0,
  cursor jsonb NOT NULL DEFAULT '{}',
  seq bigint GENERATED ALWAYS AS (coalesce((cursor->>'seq')::bigint, 0)) STORED,
  boundary bigint GENERATED ALWAYS AS (coalesce((cursor->>'boundary')::bigint, 0)) STORED,
  fence bigint GENERATED ALWAYS AS (coalesce((cursor->>'fence')::bigint, 0)) STORED,
  -- The shapes of the tables that it reads, as of the cursor.
  sources jsonb NOT NULL DEFAULT '[]',
  -- What takes effect at the next activation marker.
  staged jsonb,
  state text NOT NULL DEFAULT 'starting',
  reason text
);
INSERT INTO shore DEFAULT VALUES;

-- The assignments that the shore makes commands under, as of its cursor.
CREATE TABLE emitting (assignment bigint PRIMARY KEY, start_position text NOT NULL, blocked text);

-- A ship gets commands under the version that it runs, or else under the one that it will run.
CREATE VIEW due_to_emit AS
SELECT DISTINCT ON (a.node, a.rule) a.id AS assignment, a.node, a.rule
FROM assignments a JOIN rule_versions v USING (rule, version)
WHERE a.state <> 'ended' AND v.definition->>'direction' <> 'up'
  AND EXISTS (SELECT FROM assignments w WHERE (w.node, w.rule) = (a.node, a.rule) AND w.wanted)
ORDER BY a.node, a.rule, a.state = 'active' DESC, a.id DESC;

CREATE VIEW due_to_switch AS
SELECT node, rule FROM (
  SELECT * FROM due_to_emit UNION ALL SELECT id, node, rule FROM emitting JOIN assignments ON id = assignment
) due_or_running GROUP BY node, rule, assignment HAVING count(*) = 1;

-- The baselines of rows that ships keep but that are no longer sent. A party is the ships with the same attributes.
CREATE TABLE stale (rule text, key_hash bytea, party text, baseline bytea NOT NULL);
CREATE INDEX ON stale (rule, key_hash);

-- The ships that get one command, which is stored once.
CREATE TABLE audiences (
  id bigint PRIMARY KEY,
  last_seq bigint NOT NULL,
  changes bigint NOT NULL,
  outside_events bigint NOT NULL,
  outside_bytes bigint NOT NULL
);

CREATE TABLE members (
  node text NOT NULL,
  audience bigint NOT NULL,
  rule text NOT NULL,
  assignment bigint NOT NULL,
  -- Of the audience's changes, those that came from this ship.
  own bigint NOT NULL DEFAULT 0,
  PRIMARY KEY (node, audience)
);
CREATE INDEX ON members (audience);

-- The shore's changes are cut into pages, each named by its last seq. A ship takes its part of whole pages.
CREATE TABLE commands (
  audience bigint NOT NULL,
  page bigint NOT NULL,
  origin text NOT NULL,
  -- The boundary before the page. Pages that share one are parts of one transaction.
  opens bigint NOT NULL,
  -- See Summary in hawser/core/pages.py.
  first_seq bigint NOT NULL,
  last_seq bigint NOT NULL,
  size_bytes integer NOT NULL,
  changes integer NOT NULL,
  change_bytes integer NOT NULL,
  last_freeing_seq bigint NOT NULL,
  light boolean NOT NULL,
  oldest_time text COLLATE "C",
  newest_time text COLLATE "C",
  body bytea NOT NULL,
  emitted_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (audience, page, origin)
);
ALTER TABLE commands ALTER body SET STORAGE EXTERNAL;

-- Commands as they were packed for one ship, until it has acknowledged them.
CREATE TABLE parcels (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL,
  rules text[] NOT NULL,
  light boolean NOT NULL,
  last_seq bigint NOT NULL,
  body bytea NOT NULL
);
CREATE INDEX ON parcels (node);
ALTER TABLE parcels ALTER body SET STORAGE EXTERNAL;

CREATE TABLE deliveries (
  node text PRIMARY KEY REFERENCES nodes,
  received bigint NOT NULL DEFAULT 0,
  checkpoint bigint NOT NULL DEFAULT 0,
  -- Its Delivery workflow should be running.
  followed boolean NOT NULL DEFAULT false,
  -- Counts the ship's transactions that may have led to more work.
  follow_ups bigint NOT NULL DEFAULT 0
);

-- The commands that are in no parcel yet, and below, those that have no result.
CREATE VIEW unsent AS
SELECT m.node, m.rule, m.assignment, coalesce(f.sent, 0) AS sent, c.*
FROM members m JOIN deliveries d USING (node)
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (m.node, m.rule, 'down')
JOIN commands c ON c.audience = m.audience AND c.page > greatest(d.checkpoint, f.sent)
  AND c.last_seq > coalesce(f.sent, 0) AND c.origin <> m.node;

CREATE VIEW unfinished AS
SELECT m.node, m.rule, c.*
FROM members m JOIN deliveries d USING (node)
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (m.node, m.rule, 'down')
JOIN commands c ON c.audience = m.audience AND c.page > greatest(d.checkpoint, f.through)
  AND c.last_seq > coalesce(f.through, 0) AND c.origin <> m.node;

CREATE VIEW unanswered AS
SELECT m.node, greatest(oldest.first_seq, f.through + 1) AS seq, oldest.emitted_at
FROM members m JOIN deliveries d USING (node)
LEFT JOIN flows f ON (f.node, f.rule, f.direction) = (m.node, m.rule, 'down'),
LATERAL (
  SELECT first_seq, emitted_at FROM commands c
  WHERE c.audience = m.audience AND c.page > greatest(d.checkpoint, f.through)
    AND c.last_seq > coalesce(f.through, 0) AND c.origin <> m.node
  ORDER BY page, first_seq LIMIT 1
) oldest;

-- The shore's last change to each key of a two-way rule, until each ship's `seen` has passed it.
CREATE TABLE own_writes (
  key bytea NOT NULL,
  audience bigint NOT NULL,
  origin text NOT NULL,
  seq bigint NOT NULL,
  committed_ms bigint NOT NULL,
  PRIMARY KEY (key, audience, origin)
);
CREATE INDEX ON own_writes (audience, seq);

-- The shore's changes after `shore_seq` were made with the ship's processed up to `ship_seq`.
CREATE TABLE seen (
  node text NOT NULL,
  epoch integer NOT NULL,
  rule text NOT NULL,
  shore_seq bigint NOT NULL,
  ship_seq bigint NOT NULL,
  PRIMARY KEY (node, epoch, rule, shore_seq)
);

-- Whoever changes a conflict first locks its node's row.
CREATE TABLE conflicts (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  node text NOT NULL REFERENCES nodes,
  rule text NOT NULL,
  -- A digest of rule and key that all spellings of the key share.
  identity bytea NOT NULL,
  -- It may be encrypted, so `differences` finds it by its hash.
  key bytea NOT NULL,
  key_hash bytea NOT NULL,
  -- As it is shown, and digests of the ways in which it can be typed.
  key_text text NOT NULL,
  spellings bytea[] NOT NULL,
  -- Its table on the shore, then those related to it by foreign key.
  tables text[] NOT NULL,
  supersedes bigint UNIQUE REFERENCES conflicts,
  -- When the first of its line was opened.
  since timestamptz NOT NULL,
  opened_at timestamptz NOT NULL DEFAULT now(),
  -- The ship's backlog has arrived once the rule's changes up to this barrier, `backlog_seq`, have results.
  barrier bigint NOT NULL,
  backlog_seq bigint,
  arrived boolean NOT NULL DEFAULT false,
  -- How often its line has failed on a foreign key while a related table was in conflict.
  deferrals integer NOT NULL,
  blocked_by bigint,
  assignment bigint NOT NULL,
  states text[] NOT NULL,
  state text GENERATED ALWAYS AS (states[array_upper(states, 1)]) STORED,
  revision integer NOT NULL DEFAULT 1,
  evidence bytea NOT NULL,
  summary text NOT NULL,
  verdict bytea,
  taken text,
  decided_by text,
  reason text,
  sent boolean NOT NULL DEFAULT false,
  overdue boolean NOT NULL DEFAULT false,
  diverged boolean NOT NULL DEFAULT false,
  closed_at timestamptz
);
CREATE UNIQUE INDEX ON conflicts (identity, node) WHERE closed_at IS NULL;
CREATE INDEX ON conflicts (node, rule) WHERE closed_at IS NULL;
CREATE INDEX ON conflicts (node) WHERE closed_at IS NULL AND NOT arrived;
CREATE INDEX ON conflicts (blocked_by) WHERE blocked_by IS NOT NULL;
CREATE INDEX ON conflicts (identity, node, id);
CREATE INDEX ON conflicts (rule, id);
CREATE INDEX ON conflicts (node, id);
CREATE INDEX ON conflicts (state, id);

-- The assignments that both ends run.
CREATE VIEW runnable AS
SELECT a.id, a.node, a.rule, a.start_position AS ship_position, e.start_position AS shore_position
FROM assignments a JOIN rule_versions v USING (rule, version) LEFT JOIN emitting e ON e.assignment = a.id
WHERE a.state = 'active' AND (v.definition->>'direction' = 'up' OR e.assignment IS NOT NULL);

-- See hawser/core/snapshot.py. Whoever changes one, or its asks, first locks its node's row.
CREATE SEQUENCE snapshot_ids;
CREATE TABLE snapshots (
  id bigint PRIMARY KEY,
  node text NOT NULL REFERENCES nodes,
  rule text NOT NULL,
  purpose text NOT NULL,
  source text NOT NULL,
  since bigint NOT NULL,
  actor text NOT NULL,
  state text NOT NULL,
  followed boolean NOT NULL,
  keeps boolean NOT NULL,
  assignment bigint,
  waits_for bigint,
  created_at timestamptz NOT NULL,
  finished_at timestamptz,
  -- Its fields that are not columns.
  job jsonb NOT NULL
);
CREATE INDEX ON snapshots (node, rule) WHERE finished_at IS NULL;
CREATE INDEX ON snapshots (rule) WHERE finished_at IS NULL;
CREATE INDEX ON snapshots (rule, node, created_at);

-- A snapshot's place: what it has yet to ask, and what it waits for. An ask gets its number when it is issued.
CREATE SEQUENCE ask_numbers;
CREATE TABLE asks (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  snapshot bigint NOT NULL REFERENCES snapshots ON DELETE CASCADE,
  node text NOT NULL,
  source text NOT NULL,
  -- It goes on through the table, which waits until the rest have been issued.
  onward boolean NOT NULL,
  body bytea NOT NULL,
  number bigint UNIQUE,
  issued_at timestamptz,
  -- Its chunk has become a command, or has been settled. The row goes once its comparison has come too.
  read boolean NOT NULL DEFAULT false,
  answered boolean NOT NULL DEFAULT false
);
CREATE INDEX ON asks (snapshot);
CREATE INDEX ON asks (node) WHERE number IS NOT NULL;

CREATE TABLE differences (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  snapshot bigint NOT NULL REFERENCES snapshots ON DELETE CASCADE,
  key bytea NOT NULL,
  key_hash bytea GENERATED ALWAYS AS (sha256(key)) STORED,
  -- 0 missing, 1 extra, 2 different.
  mismatch smallint NOT NULL,
  baseline bytea,
  -- It is to be mended in this round.
  due boolean NOT NULL,
  mended boolean NOT NULL DEFAULT false,
  UNIQUE (snapshot, key_hash)
);
CREATE INDEX ON differences (snapshot, id);
CREATE INDEX ON differences (snapshot, id) WHERE due;

-- The keys that a catch-up or a resend is to mend. With no node, those of the shore's that are for whoever selects them.
CREATE TABLE sought (
  rule text NOT NULL,
  source text NOT NULL,
  purpose text NOT NULL,
  node text NOT NULL,
  key bytea NOT NULL,
  key_hash bytea GENERATED ALWAYS AS (sha256(key)) STORED,
  PRIMARY KEY (rule, source, purpose, node, key_hash)
);

-- See hawser/core/audit.py. Hawser's own account can only read it.
CREATE TABLE audit (
  id bigint PRIMARY KEY,
  at timestamptz NOT NULL,
  actor text NOT NULL,
  action text NOT NULL,
  node text,
  rule text,
  subject text NOT NULL,
  detail text NOT NULL,
  hash text NOT NULL
);
CREATE INDEX ON audit (node, id);
CREATE INDEX ON audit (rule, id);

-- Entries wait here until their transaction commits. The chain's lock is then its last, so it causes no deadlock.
CREATE TABLE audit_drafts (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  actor text NOT NULL,
  action text NOT NULL,
  node text,
  rule text,
  subject text NOT NULL,
  detail text NOT NULL
);

CREATE FUNCTION chain_audit() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = public, pg_temp AS $$
DECLARE
  last audit;
  moment timestamptz;
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('hawser audit'));
  SELECT * INTO last FROM audit ORDER BY id DESC LIMIT 1;
  moment := clock_timestamp();
  INSERT INTO audit
  SELECT coalesce(last.id, 0) + 1, moment, NEW.actor, NEW.action, NEW.node, NEW.rule, NEW.subject, NEW.detail,
    encode(sha256(string_agg(coalesce(convert_to(length(bytes) || ':', 'UTF8') || bytes, '-'), ',' ORDER BY n)), 'hex')
  FROM unnest(ARRAY[
    '1', coalesce(last.hash, ''), (coalesce(last.id, 0) + 1)::text,
    to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
    NEW.actor, NEW.action, NEW.node, NEW.rule, NEW.subject, NEW.detail
  ]) WITH ORDINALITY AS fields (field, n), convert_to(field, 'UTF8') AS bytes;
  DELETE FROM audit_drafts WHERE id = NEW.id;
  RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION chain_audit FROM PUBLIC;
CREATE CONSTRAINT TRIGGER chain AFTER INSERT ON audit_drafts INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION chain_audit();

CREATE TABLE alerts (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  kind text NOT NULL,
  node text,
  rule text,
  message text NOT NULL,
  raised_at timestamptz NOT NULL DEFAULT now(),
  cleared_at timestamptz,
  -- For the webhook: when it is next to hear of this, how often it has, and the tries since.
  tell_at timestamptz DEFAULT now(),
  told integer NOT NULL DEFAULT 0,
  tries integer NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX ON alerts (kind, node, rule) NULLS NOT DISTINCT WHERE cleared_at IS NULL;
CREATE INDEX ON alerts (node, id);
CREATE INDEX ON alerts (cleared_at);
CREATE INDEX ON alerts (tell_at) WHERE tell_at IS NOT NULL;

-- Of the certificate that each HTTP role last started with.
CREATE TABLE certificates (role text PRIMARY KEY, expires_at timestamptz NOT NULL);

-- When some worker last did what only one should do in a period, and the last revision of a flow that it saw.
CREATE TABLE turns (name text PRIMARY KEY, at timestamptz NOT NULL DEFAULT now(), revision bigint NOT NULL DEFAULT 0);
INSERT INTO turns VALUES ('alerts'), ('samples');

CREATE VIEW flow_counts AS
SELECT node, rule, direction, greatest(0, sum(made - finished)) AS pending, sum(finished) AS finished
FROM (
  SELECT node, rule, direction, coalesce((backlog->'captured')::bigint, 0) AS made,
    applied + rejected + conflicted + merged + expired AS finished
  FROM flows
  UNION ALL SELECT node, rule, 'down', changes - own, 0 FROM members JOIN audiences ON id = audience
) parts GROUP BY node, rule, direction;

CREATE TABLE samples (
  node text NOT NULL,
  at timestamptz NOT NULL,
  direction text NOT NULL,
  kept_until timestamptz NOT NULL,
  pending bigint NOT NULL,
  finished bigint NOT NULL,
  latency_ms bigint,
  PRIMARY KEY (node, at, direction)
);
CREATE INDEX ON samples (kept_until);

-- The oldest change of each rule that has stepped out of the main stream.
CREATE VIEW held AS
SELECT s.node, s.epoch, s.name, greatest(oldest.first_turn, s.settled + 1) AS seq, oldest.assignment
FROM streams s, LATERAL (
  SELECT first_turn, assignment FROM inbox i
  WHERE (i.node, i.epoch, i.stream) = (s.node, s.epoch, s.name) ORDER BY first_turn LIMIT 1
) oldest
WHERE s.name <> 'main' AND s.received > s.settled;
