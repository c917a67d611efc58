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
