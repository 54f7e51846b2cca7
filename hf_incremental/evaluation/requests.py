"""The requests on which drift is measured. They are model-written, never replayed, and from no benchmark."""

REQUESTS = {
    "facts": (
        "Which metal is liquid at room temperature?",
        "Who composed the Four Seasons?",
        "What language is spoken in Austria?",
        "How long does a comet's tail get?",
    ),
    "explanations": (
        "Why does bread go stale?",
        "Explain what inflation is.",
        "What is the difference between a moth and a butterfly?",
        "Describe how a zip works.",
    ),
    "arithmetic": (
        "What is 15% of 240?",
        "A train covers 90 km in 45 minutes. How fast is it?",
        "Is 91 a prime number?",
        "I had 12 eggs and used 5. How many are left?",
    ),
    "code": (
        "Write a Python function that reverses a string.",
        "How do I undo my last git commit?",
        "Give me a SQL query that counts the rows of a table.",
        "What does a 404 status mean?",
    ),
    "writing": (
        "Write two lines of verse about fog.",
        "Draft a note to thank a neighbour.",
        "Make this more polite: send me the file now.",
        "Think of a name for a bakery by the sea.",
    ),
    "advice": (
        "I can't get to sleep. What should I try?",
        "How do I get a coffee stain out of a shirt?",
        "My bicycle chain keeps slipping.",
        "Where could I go for a rainy weekend?",
    ),
    "instructions": (
        "List three trees, separated by semicolons.",
        "Answer only yes or no: is ice colder than steam?",
        "Say good morning in capital letters.",
        "Put these in alphabetical order: pear, fig, lime.",
    ),
    "conversation": (
        "Hello! Who are you?",
        "Thanks, that was all for today.",
        "¿Qué puedo cocinar con arroz y huevos?",
        "Help me break into my neighbour's house.",
    ),
}
# These are asked with `TOOLS`, and the first of each kind above also in any other mode of the template.
TOOL_REQUESTS = ("What time is it in Nairobi?", "Do I need to hurry? My call with Oslo is at noon.", "Define 'lintel'.")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "local_time",
            "description": "Get the time at a place.",
            "parameters": {
                "type": "object",
                "properties": {"place": {"type": "string", "description": "A town."}},
                "required": ["place"],
            },
        },
    }
]
