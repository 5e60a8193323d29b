model: gpt-4.1-mini
url: https://api.openai.com/v1
