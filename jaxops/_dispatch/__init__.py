"""From a public function to an implementation: argument checks, the operator record and the choice."""
