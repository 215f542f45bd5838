"""The template engine: compiles one Jinja source and renders it. It has no access to messages or storage.

`compiler` runs these stages once per source:

1. `validation` checks the syntax, the filter names and the layout references.
2. `layouts` merges the referenced layouts into one document.
3. `syntax` replaces the Jinja tags with placeholders, so that `html` and `escaping` can process the text
   (MJML, CSS inlining, link checks, the plain text version) once instead of once per message.
4. `undefined_checks` restores the tags, with checks for missing variables.

The result is a `CompiledTemplate`, which only substitutes each message's values.
"""
