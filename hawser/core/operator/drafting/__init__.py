"""Drafts a rule file for the shore's live tables, for `hawser rules draft`. Start reading at `rule_file.py`.

Each choice comes with its reason as a comment. What a draft cannot decide safely, it leaves commented out.
"""
