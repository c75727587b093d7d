"""`jitrl report`: from run folders to tables, figures and one page."""
